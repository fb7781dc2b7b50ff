"""Records a program: which ops ran, in which module, for how long, and with how many FLOPs and bytes."""
