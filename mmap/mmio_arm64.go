package mmap

//go:noescape
func publish(record *uint32, value uint32)

func acquire()
