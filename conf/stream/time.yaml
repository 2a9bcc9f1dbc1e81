# Each client's rows arrive in the order of a column
name: time
stages: 5
column: null
window: null
