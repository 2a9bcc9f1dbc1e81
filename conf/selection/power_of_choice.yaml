# Of candidates drawn by size, those with the highest loss
name: power_of_choice
candidates: auto
