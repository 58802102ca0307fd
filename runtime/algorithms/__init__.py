"""The maths of each algorithm. Their graphs are in conf/algorithm."""
