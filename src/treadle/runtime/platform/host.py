"""All that Python asks of the operating system. `posix.py` describes each of these, and `windows.py` has its own."""

import mmap
import sys

if sys.platform == "win32":
    from treadle.runtime.platform import windows as _system
else:
    from treadle.runtime.platform import posix as _system

PAGE_BYTES = mmap.PAGESIZE
zeroed_pages, forbid_page = _system.zeroed_pages, _system.forbid_page
around_fork = _system.around_fork

host_name = _system.host_name
create_held, remove_unless_held = _system.create_held, _system.remove_unless_held
rename, sync_folder, inherit_access = _system.rename, _system.sync_folder, _system.inherit_access

physical_memory, process_limits = _system.physical_memory, _system.process_limits
allowed_cores, fast_cores, cache_sizes = _system.allowed_cores, _system.fast_cores, _system.cache_sizes
