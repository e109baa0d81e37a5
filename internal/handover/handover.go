// Package handover is the seam between package message and the fast links: the
// ways in which a link moves a buffer without passing it through its rings.
package handover

import "net"

// Of returns the link under a connection, or nil if it has no rings.
// Package transport sets it.
var Of = func(net.Conn) Link { return nil }

// A Link is a stream whose writer can tell how far the peer has read. The
// reading of a frame thus acknowledges the buffer that it names, and no
// acknowledgement can be stuck behind data going the other way.
type Link interface {
	// Token is the same at both ends of this connection, and tells it from a
	// pair of connections that a proxy joins.
	Token() uint64
	// Written returns the position after the last byte sent.
	Written() uint64
	// AwaitRead waits, as a write does, until the peer has read to a position.
	AwaitRead(position uint64) error
	// CountAsRead says that n bytes still on loan are no reason for Close to reset.
	CountAsRead(n int)
}

// MaxFiles is the most descriptors that may wait for [Files.ReceiveFile].
const MaxFiles = 8

// Files is a link that carries descriptors beside its bytes.
type Files interface {
	Link
	// KeepFiles must be called before the peer sends one.
	KeepFiles()
	// SendFile sends a copy of a descriptor, without waiting.
	SendFile(fd int) error
	// ReceiveFile returns the oldest descriptor sent, without waiting. It must
	// not run concurrently with a read.
	ReceiveFile() (fd int, err error)
}

// A Region is memory that the peer has exposed.
type Region struct {
	Address uint64
	Key     uint32
}

// Remote is a link whose ends can read each other's memory.
type Remote interface {
	Link
	// Expose lets the peer read a prefix of p, of n bytes, until revoke is
	// called. It gives fewer than all if locked memory is short.
	Expose(p []byte) (r Region, n int, revoke func(), err error)
	// Pull fills a prefix of p from the region, as a read does.
	Pull(p []byte, r Region) (n int, err error)
	// Acknowledge tells the peer at once how far this end has read.
	Acknowledge()
}
