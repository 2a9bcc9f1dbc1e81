# Your own loss and metrics, in a subclass of Task: task._target_=my_tasks.Survival
name: custom
_target_: simulator.Task
loss: null
