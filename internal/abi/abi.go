// Package abi holds the structs and constants of the kernel's RDMA interfaces,
// generated from the uapi headers. The layouts are the same on amd64 and arm64.
// To use one that is missing, refer to it and run go generate.
//
// Constants keep their C names. Struct names lose or shorten their prefix:
// ib_uverbs_create_qp is CreateQP, rdma_ucm_connect is UCMConnect, and
// mlx5_ib_create_cq is MLX5CreateCQ. Flexible array members are left out.
// A union of integers of one size is its first member; any other union is raw
// bytes with one accessor per member. Fields that the header declares
// big-endian are marked so, and are not converted.
package abi

import "unsafe"

//go:generate go run ./gen

// Bytes returns the memory of *p, which must hold no pointers.
func Bytes[T any](p *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

// SliceBytes returns the memory of s, whose elements must hold no pointers.
func SliceBytes[T any](s []T) []byte {
	var elem T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), uintptr(len(s))*unsafe.Sizeof(elem))
}

// Decode copies b into a new T. As in the kernel, missing bytes read as zero
// and extra bytes are ignored.
func Decode[T any](b []byte) T {
	var v T
	copy(Bytes(&v), b)
	return v
}
