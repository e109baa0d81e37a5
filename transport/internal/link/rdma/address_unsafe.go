//go:build linux

package rdma

import "unsafe"

// addressOf returns the address that mapped memory will have for the peer once it is registered.
func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
