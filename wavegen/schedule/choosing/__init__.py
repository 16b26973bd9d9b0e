"""Chooses the tiles that are None, and the splits and the cluster that go with them, from a model of the device.

`work` counts what the graph does, and `tilings` what each set of tiles takes of a multiprocessor. `steps` and `timing`
turn that into cycles. `lengths` puts a call's sizes into classes, and `chooser` keeps a shortlist for each.
"""
