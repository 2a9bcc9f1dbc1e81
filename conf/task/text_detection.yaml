# Boxes around words, from vertical anchors; scored by DetEval
name: text_detection
recipe: paper
side_weight: 2.0
