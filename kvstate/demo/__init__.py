"""The story that `kvstate demo` tells: a shop caches its catalogue and answers searches."""
