# Each client's data is fixed
name: none
