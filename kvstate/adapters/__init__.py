"""Run other libraries' models on a kvstate cache. Each adapter needs the extra of its name."""
