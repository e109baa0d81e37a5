// Package transfer reads and writes another process's memory.
//
// An [Engine] owns regions of memory. The owner of a [Region] gives its [Handle]
// to other processes, by any means. Each of those calls [Peer.Read] or [Peer.Write]
// on its connection to the owner, whose program takes no part in the transfer.
//
//	region, err := engine.Alloc(64<<20, transfer.RemoteRead) // the owner
//	handle := region.Handle()
//
//	peer, err := engine.Open(ctx, conn) // both ends
//	err = peer.Read(ctx, local, handle, transfer.Range{Length: 64 << 20})
//
// The same calls work on every connection:
//
//   - On rdma they are one-sided RDMA READs and WRITEs, striped over all the cards
//     that reach the peer. If a card fails, the others or the stream take over.
//   - On shm the peer maps an allocated region and copies directly. It can also
//     look at the region in place, with [Peer.View].
//   - Otherwise, as on tcp or under TLS, the bytes go through the connection's stream.
//
// # Ownership
//
// A batch may touch its local ranges from the start of the call until Read, Write
// or [Batch.Wait] returns, and never after that, whatever the outcome. If it
// fails, any part of its destination may have been written.
//
// A peer that holds a handle can access the region at any time until
// [Region.Close]. The package does not order its accesses with the owner's own,
// nor the ranges of one batch with each other, nor batches that are in flight
// together. Use a notice ([Batch.Notice]) to tell the owner that data has landed.
//
// # Concurrency
//
// The methods of Engine, Region and Peer may be called concurrently. A Batch is
// for one goroutine at a time.
package transfer

// A batch passes these stages:
//
//  1. Its handle and ranges are checked (handle.go, batch.go).
//  2. At a handle's first use, the owner is asked for a memory file or RDMA keys
//     (remote.go; the owner's side is in serve.go). With a file, the caller copies and is done.
//  3. Otherwise the batch is cut into pieces. They go on the rails (rails.go), which
//     connect.go makes, or through the stream (writer.go, reader.go, wire.go).
//  4. When the last piece has completed, the notice goes through the stream (notice.go).
