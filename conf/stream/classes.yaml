# Stages, each with only its own classes
name: classes
stages: 5
