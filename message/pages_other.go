//go:build !linux

package message

func prepare([]byte)      {}
func populate([]byte)     {}
func discardPages([]byte) {}
