# A subclass of ServerOptimizer: server._target_=my_parts.Lion
name: custom
_target_: ???
