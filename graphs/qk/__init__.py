"""Why a head attends where it does, read off term matrices."""
