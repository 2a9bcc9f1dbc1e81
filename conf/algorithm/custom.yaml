# A subclass of Algorithm: algorithm._target_=my_methods.Method
name: custom
_target_: ???
