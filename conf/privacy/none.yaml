# No privacy
name: none
