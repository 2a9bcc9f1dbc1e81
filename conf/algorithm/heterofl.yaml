# Clients train narrower corners of one model
name: heterofl
widths: [1.0, 0.5, 0.25, 0.125, 0.0625]
redraw: false
label_mask: false
