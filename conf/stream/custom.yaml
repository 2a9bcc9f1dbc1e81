# Your own simulator.Stream
name: custom
_target_: ???
