# The build writes this module, with the version of the torch that it compiled against.
__version__: str
