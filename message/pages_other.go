//go:build !linux

package message

func prepare([]byte)      {}
func discardPages([]byte) {}
