package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/side"
)

const (
	// regrantAfter is how long a grant that its owner could not complete is used before asking again.
	regrantAfter = 5 * time.Second
	// fileTimeout bounds the wait for a file that the peer says it has sent.
	fileTimeout = 5 * time.Second
	// copyStep is how much is copied between two looks for a cancellation.
	copyStep = 4 << 20
)

// A grant is the owner's reply to a kindAttach.
//
//	0 whether a file was sent   1 number of keys   2 for each key: its rail (4), the key (12)
//
// Any text after that says why a file or a key is missing for now.
type grant struct {
	file   bool
	keys   []railKey
	reason []byte
}

type railKey struct {
	rail uint32
	key  side.Key
}

const railKeySize = 4 + side.KeySize

func (g *grant) encode() []byte {
	b := []byte{0, byte(len(g.keys))}
	if g.file {
		b[0] = 1
	}
	for _, k := range g.keys {
		b = k.key.Append(wire.AppendUint32(b, k.rail))
	}
	return append(b, g.reason...)
}

func parseGrant(b []byte) (g grant, err error) {
	if len(b) < 2 || len(b) < 2+int(b[1])*railKeySize {
		return g, violation("a grant of %d bytes", len(b))
	}
	g.file, g.reason = b[0] != 0, b[2:]
	for range b[1] {
		g.keys = append(g.keys, railKey{wire.Uint32(g.reason), side.ParseKey(g.reason[4:])})
		g.reason = g.reason[railKeySize:]
	}
	return g, nil
}

// A remote is what this end has been granted of one of the peer's regions. It does not change.
type remote struct {
	handle  handle
	keys    []railKey
	epoch   uint64
	expires time.Time // zero if the grant is complete

	file    *side.File // nil unless it is mapped
	bytes   []byte
	revoked *atomic.Uint64
	users   gate
	unmap   sync.Once
}

func (r *remote) key(rail uint32) (side.Key, bool) {
	for _, k := range r.keys {
		if k.rail == rail {
			return k.key, true
		}
	}
	return side.Key{}, false
}

// hold keeps the region mapped until release, unless it has been forgotten.
func (r *remote) hold() bool {
	if r.users.enter() {
		return true
	}
	r.release()
	return false
}

func (r *remote) release() {
	if r.users.leave() {
		go r.unmap.Do(r.file.Close) // the last mapping frees the memory, which takes time
	}
}

// attach returns what this end has of a region, after asking its owner if that
// could bring more. The result is nil if there is no side channel.
func (p *Peer) attach(ctx context.Context, h handle) (*remote, error) {
	for asked := false; ; asked = true {
		r, c, err := p.lookUp(h, asked)
		if c == nil {
			return r, err
		}
		if err := p.await(ctx, c); err != nil {
			return nil, err
		}
	}
}

// lookUp returns the grant for a handle, or else a call that will bring one.
func (p *Peer) lookUp(h handle, asked bool) (*remote, *call, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	r, channels := p.remotes[h.token()], &p.channels
	switch {
	case p.failure() != nil:
		return nil, nil, p.failure()
	case r != nil && r.handle != h:
		return nil, nil, ErrDamagedHandle
	case r != nil && r.file != nil:
		p.last.Store(r)
		return r, nil, nil
	case asked, channels.socket == nil && len(channels.rails) == 0,
		r != nil && r.epoch == channels.epoch && (r.expires.IsZero() || time.Now().Before(r.expires)):
		return r, nil, nil
	}
	c := p.attaching[h]
	if c == nil {
		request := header{kind: kindAttach, code: uint8(h.access() &^ wantFile), number: uint64(h.size()), token: h.token()}
		if channels.socket != nil {
			request.code |= wantFile
		}
		c = p.request(request, &remote{handle: h, epoch: channels.epoch})
		p.attaching[h] = c
	}
	return nil, c, nil
}

// granted completes r from the body of its owner's reply. It runs on the reader,
// so that files are taken in their order, and before any revocation.
func (p *Peer) granted(r *remote, body []byte) error {
	g, err := parseGrant(body)
	if err != nil {
		return err
	}
	var why error
	if r.keys = g.keys; len(g.reason) > 0 {
		why = peerSays(g.reason)
	}
	if g.file {
		why = cmp.Or(p.receiveFile(r), why)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if why != nil {
		p.why, r.expires = why, time.Now().Add(regrantAfter)
	}
	p.forget(r.handle.token())
	if p.remotes[r.handle.token()] = r; p.err != nil {
		p.forget(r.handle.token())
	}
	return nil
}

func (p *Peer) receiveFile(r *remote) (err error) {
	p.mu.Lock()
	socket := p.channels.socket
	p.mu.Unlock()
	size := int(r.handle.size())
	if socket == nil || int64(size) != r.handle.size() {
		return errors.New("the peer's memory file cannot be received")
	}
	r.file, err = socket.ReceiveFile(time.Now().Add(fileTimeout), size, sharing(r.handle.access()))
	if err == nil {
		r.bytes, r.revoked = r.file.Bytes(), r.file.Word(wordRevoked)
	} else if errors.Is(err, os.ErrDeadlineExceeded) { // if it came later, it would be taken for the next region's
		socket.Close()
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.channels.socket == socket {
			p.channels.socket = nil
			p.reconnectLater()
		}
	}
	return err
}

// forget drops the grant of a region, if there is one. It needs mu.
func (p *Peer) forget(t token) {
	r := p.remotes[t]
	delete(p.remotes, t)
	if r != nil && r.file != nil {
		p.last.CompareAndSwap(r, nil)
		r.users.enter()
		r.users.shut()
		r.release()
	}
}

// copyMapped carries out a batch on a mapping that is held.
func (p *Peer) copyMapped(ctx context.Context, need Access, local *Region, r *remote, ranges []Range) (err error) {
	if !local.hold() {
		return ErrRegionClosed
	}
	var total, checked int64
	for i := 0; i < len(ranges) && err == nil && r.revoked.Load() == 0; i++ {
		piece := ranges[i]
		to, from := local.memory.Bytes[piece.Local:][:piece.Length], r.bytes[piece.Remote:][:piece.Length]
		if need == RemoteWrite {
			to, from = from, to
		}
		for len(from) > 0 && err == nil {
			n := side.Copy(to, from[:min(len(from), copyStep)])
			to, from, total = to[n:], from[n:], total+int64(n)
			if total-checked >= copyStep {
				checked, err = total, p.interruption(ctx, local, r)
			}
		}
	}
	local.release()
	p.mappedBytes.Add(uint64(total))
	if r.revoked.Load() != 0 {
		return ErrStaleHandle
	}
	return err
}

// interruption returns why a long copy must stop, if it must.
func (p *Peer) interruption(ctx context.Context, local *Region, r *remote) error {
	switch {
	case local.users.isShut():
		return ErrRegionClosed
	case r.revoked.Load() != 0:
		return ErrStaleHandle
	case r.users.isShut():
		p.mu.Lock()
		defer p.mu.Unlock()
		return cmp.Or(p.failure(), ErrStaleHandle)
	}
	return ctx.Err()
}

// A View is a remote region, mapped into this process.
type View struct {
	remote *remote
	closed atomic.Bool
}

// View returns a remote region's own memory, so that it can be used with no copy
// at all. That takes a peer on shm, and a region from [Engine.Alloc] with
// [RemoteRead] but not [CopyOnly]. Otherwise the error matches
// [errors.ErrUnsupported], and the caller should use [Peer.Read].
func (p *Peer) View(ctx context.Context, remote Handle) (*View, error) {
	h, err := parseHandle(remote)
	switch {
	case ctx == nil:
		err = errNilContext
	case err == nil && h.access()&RemoteRead == 0:
		err = fmt.Errorf("%w: the remote region lacks RemoteRead (its owner must grant that)", ErrAccess)
	}
	if err != nil {
		return nil, opError("view", err)
	}
	r, err := p.attach(ctx, h)
	switch {
	case err != nil:
	case r == nil || r.file == nil:
		err = fmt.Errorf("the region cannot be mapped: %w (use Read; Peer.Fallback may say why)", errors.ErrUnsupported)
	case !r.hold():
		err = ErrStaleHandle
	case r.revoked.Load() != 0:
		r.release()
		err = ErrStaleHandle
	default:
		return &View{remote: r}, nil
	}
	return nil, opError("view", err)
}

// Bytes returns the region's memory, or nil after Close. Others may change it at
// any time. Unless the region has [RemoteWrite], writing to it crashes the program.
func (v *View) Bytes() []byte {
	if v.closed.Load() {
		return nil
	}
	return v.remote.bytes
}

// Stale reports whether the owner has closed the region, or the connection has
// ended. The bytes stay readable until the view is closed, and keep their memory.
func (v *View) Stale() bool {
	if !v.remote.hold() {
		return true
	}
	defer v.remote.release()
	return v.remote.revoked.Load() != 0
}

// Close ends the view, after which its bytes must not be used. Closing again
// returns an error that matches [os.ErrClosed].
func (v *View) Close() error {
	if v.closed.Swap(true) {
		return opError("close view", os.ErrClosed)
	}
	v.remote.release()
	return nil
}
