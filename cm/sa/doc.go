//go:build linux

// Package sa speaks InfiniBand subnet administration: the methods and
// attributes of the SA class, the wire form of path records and ClassPortInfo,
// and a [Client] that asks the subnet administrator through the kernel's user
// MAD device.
//
// Only InfiniBand subnets have an administrator. On RoCE the connection manager
// makes up a path record itself; package cm returns it as a [PathRecord] too.
//
// Decoded values own their memory. A Client may be used by several goroutines
// and asks one question at a time.
//
// The client has run against opensm on a simulated fabric and over the user MAD
// device of Soft-RoCE, but not on a real InfiniBand subnet.
package sa
