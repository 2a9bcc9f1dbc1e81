# A subclass of Aggregator: aggregator._target_=my_parts.Rule
name: custom
_target_: ???
mixing: null
bucketing: null
