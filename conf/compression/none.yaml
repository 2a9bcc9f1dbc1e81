# Updates in float32
name: none
