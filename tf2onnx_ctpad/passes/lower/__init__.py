"""Valid nodes that some runtime gets wrong, and the forms that it gets right. `faults.py` lists them."""
