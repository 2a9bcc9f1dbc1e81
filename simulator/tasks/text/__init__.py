"""Text detection with vertical anchors: targets, text lines and DetEval."""
