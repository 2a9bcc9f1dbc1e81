# All clients are honest
name: none
