// Package transport is a faster net.Listen and net.Dial. A connection runs over
// shared memory when both ends are on one host, over RDMA when both hosts have
// a device, and over plain TCP with everyone else.
//
//	l, err := transport.Listen("tcp", ":8080")
//	c, err := transport.Dial("tcp", "db.internal:8080")
//
// # Networks
//
// With "tcp", "tcp4" and "tcp6", one listener serves all three links on one
// port, and a dial takes the best that works. Plain TCP clients and servers
// interoperate. [Conn.Link] tells which link a connection is on, and
// [Conn.Fallback] why it is not on a faster one.
//
// "shm" and "rdma" give that link or an error that says why not. A "shm"
// address may also be a socket path, for containers that share a volume.
//
// For datagrams, see [ListenPacket] and [ListenMulticast].
//
// # Behaviour
//
// A [Conn] behaves as a [net.TCPConn] does, and its methods may be called
// concurrently. Errors are [*net.OpError] around what package net would give;
// a clean end of stream is a bare [io.EOF]. Nothing is encrypted unless TLS
// runs on top.
//
// [Conn.Reserve] and [Conn.Peek] lend the connection's own buffers, so that a
// program can send and receive without a copy.
//
// On systems other than Linux the package gives plain TCP and UDP.
package transport
