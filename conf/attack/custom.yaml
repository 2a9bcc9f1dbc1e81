# A subclass of Attack: attack._target_=my_code.Mimic
name: custom
_target_: ???
fraction: 0.2
outsiders: false
