# No client is forgotten
name: none
