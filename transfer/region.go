package transfer

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/internal/side"
)

// Access says what peers may do with a region. With neither right, the region
// serves only as the local end of this process's own transfers.
type Access uint8

const (
	// RemoteRead lets peers read the region.
	RemoteRead Access = 1 << iota
	// RemoteWrite lets peers write the region.
	RemoteWrite
	// CopyOnly keeps peers on this host from mapping an allocated region. Their
	// transfers go through the stream, so each request is checked, and they have
	// no access once their connection or the region is closed.
	CopyOnly
)

// A Region is memory that transfers can use: as their local end, and as the
// remote end of any peer that holds its handle. The garbage collector does not
// free it; call [Region.Close].
type Region struct {
	engine *Engine
	handle handle
	memory side.Memory
	file   *side.File // nil unless peers may map the region
	noFile error      // why an attempt to make one failed
	free   func()

	users   gate
	drained chan struct{}
	closing sync.Mutex

	mu       sync.Mutex
	attached map[*Peer]struct{} // the peers to tell of the closing
}

// A gate counts the users of some memory, and lets no more in once it is shut.
type gate struct{ state atomic.Int64 }

const gateShut = 1 << 40

// enter must be followed by leave, even if it returns false.
func (g *gate) enter() bool { return g.state.Add(1) < gateShut }

// leave reports whether the gate is now shut and empty. That can happen more than once.
func (g *gate) leave() bool { return g.state.Add(-1) == gateShut }

func (g *gate) shut()        { g.state.Or(gateShut) }
func (g *gate) isShut() bool { return g.state.Load() >= gateShut }
func (g *gate) inUse() bool  { return g.state.Load()%gateShut != 0 }

// wordRevoked is the word of a region's file that its owner sets at Close.
const wordRevoked = 0

func checkRegion(size int, a Access) error {
	switch {
	case size <= 0 || int64(size) > MaxRegionSize:
		return invalid("a region of %d bytes", "use 1 byte to 1 TiB", size)
	case a&^(RemoteRead|RemoteWrite|CopyOnly) != 0:
		return invalid("access %#x", "combine RemoteRead, RemoteWrite and CopyOnly", uint8(a))
	}
	return nil
}

func sharing(a Access) side.Sharing {
	if a&RemoteWrite != 0 {
		return side.Writable
	}
	return side.ReadOnly
}

// Alloc returns a new region of size zeroed bytes, with huge pages where the host
// provides them. Peers on this host map it if it has RemoteRead but not
// CopyOnly. Such a region holds a file descriptor, and all its memory from the start.
func (e *Engine) Alloc(size int, a Access) (*Region, error) {
	err := checkRegion(size, a)
	if err != nil {
		return nil, opError("alloc", err)
	}
	r := new(Region)
	if a&(RemoteRead|CopyOnly) == RemoteRead { // a mapping can always be read
		r.file, r.noFile = side.NewFile("ringlane-region", size, sharing(a))
	}
	if r.file != nil {
		r.memory.Bytes, r.free = r.file.Bytes(), r.file.Close
	} else if r.memory.Bytes, r.free, err = side.Private(size); err != nil {
		return nil, opError("alloc", err)
	}
	if err := e.add(r, a); err != nil {
		r.free()
		return nil, opError("alloc", err)
	}
	return r, nil
}

// Register makes a region of memory that the caller has: Go memory, or a mapping
// such as a file's. A mapping must stay valid, and its file must not shrink,
// until the region is closed. It may be read-only if a lacks RemoteWrite.
//
// Cards access the memory directly. Peers on this host cannot map it, so their
// transfers go through the stream.
func (e *Engine) Register(b []byte, a Access) (*Region, error) {
	if err := checkRegion(len(b), a); err != nil {
		return nil, opError("register", err)
	}
	r := &Region{free: func() {}}
	r.memory.Bytes, r.memory.ReadOnly = b[:len(b):len(b)], !writable(&b[0]) || !writable(&b[len(b)-1])
	if r.memory.ReadOnly && a&RemoteWrite != 0 {
		return nil, opError("register", fmt.Errorf("%w: the memory is read-only (map it for writing, or leave out RemoteWrite)", ErrAccess))
	}
	if err := e.add(r, a); err != nil {
		return nil, opError("register", err)
	}
	return r, nil
}

func (e *Engine) add(r *Region, a Access) error {
	r.engine, r.handle, r.drained = e, newHandle(len(r.memory.Bytes), a), make(chan struct{}, 1)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return errEngineClosed
	}
	e.regions[r.handle.token()] = r
	return nil
}

// Bytes returns the region's memory, or nil after Close.
func (r *Region) Bytes() []byte {
	if r.users.isShut() {
		return nil
	}
	return r.memory.Bytes
}

// Handle returns a copy of the region's handle.
func (r *Region) Handle() Handle { return slices.Clone(r.handle[:]) }

// hold keeps the region's memory usable until release, unless the region is closed.
func (r *Region) hold() bool {
	if r.users.enter() {
		return true
	}
	r.release()
	return false
}

func (r *Region) release() {
	if r.users.leave() {
		signal(r.drained)
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Close revokes the region's handle. Peers' later requests fail with
// [ErrStaleHandle], and those in progress may. Batches that have it as their
// local region fail with [ErrRegionClosed]. Close does not wait for any peer.
//
// When Close returns, neither this package nor a card touches the memory any
// more. Memory from [Engine.Alloc] has been freed, and using it may crash the
// program. Closing again returns ErrRegionClosed.
func (r *Region) Close() error {
	r.closing.Lock()
	defer r.closing.Unlock()
	if r.users.isShut() {
		return opError("close", ErrRegionClosed)
	}
	r.users.shut()
	if r.file != nil {
		r.file.Word(wordRevoked).Store(1)
	}
	if r.users.inUse() {
		for _, p := range r.engine.allPeers() {
			p.abandon(r)
		}
	}
	for r.users.inUse() {
		<-r.drained
	}
	r.mu.Lock()
	attached := r.attached
	r.attached = nil
	r.mu.Unlock()
	for p := range attached {
		p.revoke(r)
	}
	r.memory.Close()
	r.free()
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	delete(r.engine.regions, r.handle.token())
	return nil
}

// setAttached notes whether a peer has a mapping or keys of the region.
func (r *Region) setAttached(p *Peer, attached bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case !attached:
		delete(r.attached, p)
	case r.attached == nil:
		r.attached = map[*Peer]struct{}{p: {}}
	default:
		r.attached[p] = struct{}{}
	}
}
