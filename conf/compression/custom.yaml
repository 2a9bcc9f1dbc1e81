# A subclass of Compression: compression._target_=my_parts.Signs
name: custom
_target_: ???
