# Your own nn.Module: model._target_=my_nets.Net +model.width=32
name: custom
_target_: ???
