"""The language's ops, a file for each family: the function that users call beside its typing rule."""
