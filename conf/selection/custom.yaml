# Your own Selection, by _target_
name: custom
_target_: ???
