"""The joint dual of Theorem 3.3, minimised by jaxopt. It is the faster method for very many cells."""
