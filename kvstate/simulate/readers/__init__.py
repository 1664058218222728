"""One reader for each format of trace. Each turns records into requests, in order of arrival."""
