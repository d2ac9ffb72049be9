"""The array IR: graphs, primitives, reverse-mode derivatives and analyses."""
