//go:build linux && (amd64 || arm64)

package mlx5_test

import "unsafe"

// ownMemory is the address space of this process.
type ownMemory struct{}

// at returns mapped memory by its address, as a device would reach it.
func at(addr uint64, n int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), n)
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func (ownMemory) ReadAt(b []byte, addr int64) (int, error) {
	return copy(b, at(uint64(addr), len(b))), nil
}

func (ownMemory) WriteAt(b []byte, addr int64) (int, error) {
	return copy(at(uint64(addr), len(b)), b), nil
}

func wordAt(addr uint64) *uint32 { return (*uint32)(unsafe.Pointer(&at(addr, 4)[0])) }
