package mmap

// publish is a plain store: the compiler and the processor both keep it behind earlier accesses.
func publish(record *uint32, value uint32) { *record = value }

func acquire() {}
