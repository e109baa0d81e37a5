//go:build linux

package rdma

import (
	"context"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/link/rdma/flow"
	"github.com/ringlane/ringlane/verbs"
)

// A DialFormat is the dialer's side of one version of the handshake's private data.
type DialFormat interface {
	// FirstRelease reports whether this is version 1.
	FirstRelease() bool
	Request(own Hello) []byte
	// ParseAnswer reads the acceptance of a request.
	ParseAnswer(request, answer []byte) (Hello, error)
	// ParseRejection returns the error for a rejection, which may be an [*MTUError].
	ParseRejection(rejection []byte) error
}

// An AcceptFormat is the listener's side of one version of the handshake's private data.
type AcceptFormat interface {
	// FirstRelease reports whether this is version 1.
	FirstRelease() bool
	Answer(own Hello) []byte
	// Rejection encodes the kind of err, which may be an [*MTUError].
	Rejection(err error) []byte
}

// Connect makes a lane to a listener that speaks the format. Its rings have the
// size given, or the listener's if that is smaller.
func Connect(ctx context.Context, from netip.Addr, to netip.AddrPort, size int, o link.Options, f DialFormat) (*link.Lane, error) {
	if err := checkRing(size); err != nil {
		return nil, err
	}
	from, to = from.Unmap(), netip.AddrPortFrom(to.Addr().Unmap(), to.Port())
	maxMTU, retried := verbs.MTU4096, false
	for {
		id, err := newID(nil)
		if err != nil {
			return nil, stepPrepare.failed(to, err)
		}
		b := newBuilder(id, o, f.FirstRelease())
		lane, err := b.connect(ctx, from, to, size, maxMTU, f)
		if err == nil {
			return lane, nil
		}
		Discard(b.driver)
		smaller, _ := errors.AsType[*MTUError](err)
		switch {
		case smaller != nil && smaller.MTU >= verbs.MTU256 && smaller.MTU < b.own.MTU:
			maxMTU = smaller.MTU
		// The rejection has cleared the stale connection. On iWARP the source
		// port is one of TCP's, which the connection manager picks blindly.
		case !retried && (errors.Is(err, cm.RejectStaleConnection) || errors.Is(err, unix.EADDRINUSE)):
			retried = true
		default:
			return nil, err
		}
	}
}

// connect makes one request.
func (b *builder) connect(ctx context.Context, from netip.Addr, to netip.AddrPort, size int, maxMTU verbs.MTU, f DialFormat) (lane *link.Lane, err error) {
	if err := b.resolve(ctx, from, to); err != nil {
		return nil, stepResolve.failed(to, err)
	}
	if err := b.useDevice(ctx); err != nil {
		return nil, stepPrepare.failed(to, err)
	}
	b.own.MTU = min(b.own.MTU, maxMTU)
	if err := inTurn(ctx, func() error {
		if err := b.createQueues(size); err != nil || !b.firstRelease {
			return err
		}
		return b.pinReceiveRing(size) // version 1 has the key in the request
	}); err != nil {
		return nil, stepPrepare.failed(to, err)
	}
	peer, err := b.request(ctx, f)
	if err != nil {
		return nil, stepConnect.failed(to, err)
	}
	b.ready.Store(true)
	if err := inTurn(ctx, func() (err error) {
		lane, err = b.open(peer)
		return err
	}); err != nil {
		return nil, stepPrepare.failed(to, err)
	}
	return lane, stepProbe.failed(to, b.probe(ctx))
}

func (b *builder) resolve(ctx context.Context, from netip.Addr, to netip.AddrPort) error {
	if class := b.options.TrafficClass; class != 0 {
		if err := b.id.SetTOS(class); err != nil {
			return err
		}
	}
	var source cm.Addr
	if from.IsValid() && !from.IsUnspecified() {
		source = cm.IP(netip.AddrPortFrom(from, 0))
	}
	return b.id.Resolve(ctx, source, cm.IP(to))
}

func (b *builder) request(ctx context.Context, f DialFormat) (Hello, error) {
	request := f.Request(b.own)
	peer, err := b.id.Connect(ctx, b.params(request))
	if rejection, ok := errors.AsType[*cm.RejectError](err); ok {
		if err = kernelRejection(rejection); err == nil {
			err = f.ParseRejection(rejection.PrivateData)
		}
	}
	if err != nil {
		return Hello{}, err
	}
	return f.ParseAnswer(request, peer.PrivateData)
}

// probeSize is more than one packet of the largest MTU.
const probeSize = 4096 + 1

// probe writes zeros to the far end of the peer's empty ring, and waits until they
// have arrived. The connection manager's small packets can pass where full-sized
// ones are dropped. In version 2 the key of our ring follows, as an immediate.
func (b *builder) probe(ctx context.Context) error {
	writes := []flow.Write{{Position: uint64(len(b.sendBytes) - probeSize), Len: probeSize}}
	if !b.firstRelease {
		writes = append(writes, flow.Write{Imm: b.own.Key, HasImm: true})
	}
	b.mu.Lock()
	if b.running {
		for slot, w := range writes {
			w.ID, _ = b.flow.Claim() // every slot is free
			b.encode(slot, w)
		}
		b.post(b.writes[:len(writes)])
	}
	b.flow.Fence()
	b.mu.Unlock()
	return Await(ctx, b.driver, func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return !b.flow.Fencing()
	})
}

type conditionFunc func() bool

func (f conditionFunc) Ready() bool { return f() }

// Await sleeps until done reports true, on a lane that no stream uses yet. It
// returns an error if the lane breaks or ctx ends first.
func Await(ctx context.Context, d link.Driver, done func() bool) error {
	defer context.AfterFunc(ctx, func() { d.Interrupt(link.In) })()
	over := conditionFunc(func() bool { return d.Peer()&link.Broken != 0 || ctx.Err() != nil || done() })
	for !over() {
		d.Sleep(link.In, over)
	}
	d.Poll()
	switch {
	case done():
		return nil
	case d.Peer()&link.Broken != 0:
		return d.Err()
	default:
		return ctx.Err()
	}
}

// Accept answers a request that a [Port] has received, and takes over its id. The
// rings have the size given, or the dialer's if that is smaller. The lane is ready
// to send once the dialer has been heard from. After an error the request has been rejected.
func Accept(ctx context.Context, id *cm.ID, peer Hello, size int, o link.Options, f AcceptFormat) (*link.Lane, error) {
	size = min(size, peer.Ring)
	err := checkRing(size)
	if err == nil {
		_, err = eventChannel.Acquire()
	}
	if err != nil {
		Reject(id, f.Rejection(err))
		return nil, classify(err)
	}
	b := newBuilder(id, o, f.FirstRelease())
	lane, err := b.accept(ctx, peer, size, f)
	if err != nil {
		err = classify(err)
		_ = id.Reject(f.Rejection(err)) // the dialer may have given up
		Discard(b.driver)
		return nil, err
	}
	return lane, nil
}

func (b *builder) accept(ctx context.Context, peer Hello, size int, f AcceptFormat) (lane *link.Lane, err error) {
	if err := b.useDevice(ctx); err != nil {
		return nil, err
	}
	if b.own.MTU < peer.MTU {
		return nil, &MTUError{b.own.MTU}
	}
	b.own.MTU, b.awaitsKey = peer.MTU, !b.firstRelease
	err = inTurn(ctx, func() (err error) {
		if err = b.createQueues(size); err != nil {
			return err
		}
		if lane, err = b.open(peer); err != nil {
			return err
		}
		return b.id.StartAccept(b.params(f.Answer(b.own)))
	})
	return lane, err
}

// Reject refuses a request that a [Port] has received, and closes its id.
func Reject(id *cm.ID, rejection []byte) {
	_ = id.Reject(rejection) // the dialer may have given up
	_ = id.Close()
}
