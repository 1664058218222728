"""From a cache's commands to files.

`writer` queues them on the serving thread, and `thread` hands them to `recorder`, which encodes and
perhaps redacts them. `files` appends the records. A large tree's checkpoint is queued `frozen`.
"""
