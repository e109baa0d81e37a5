//go:build linux

package rdma

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// maxRequests bounds the requests that a rendezvous has not answered yet.
	maxRequests = 1024
	// portAttempts is how many ports Listen tries. On iWARP the connection
	// manager can pick one that a TCP socket has.
	portAttempts = 8
)

var (
	errTooManyRequests = reason.New(reason.Limit, "over %d requests for RDMA lanes are waiting", maxRequests)
	errAnswered        = reason.New(reason.Peer, "%w: the request has been refused already", cm.ErrClosed)
)

// A Rendezvous is the RDMA port on which a process takes requests for lanes.
type Rendezvous struct {
	port   *Port
	number uint16
	handle func(link.Request)

	mu      sync.Mutex
	waiting map[*request]struct{}
	active  int // those waiting, and those in Accept
}

// Listen opens a rendezvous on a free port of every address, IPv4 and IPv6,
// including those of devices that appear later. It calls handle for each
// well-formed request, on a goroutine of its own.
func Listen(handle func(link.Request)) (*Rendezvous, error) {
	r := &Rendezvous{handle: handle, waiting: map[*request]struct{}{}}
	// Each family has its own id, because Soft-iWARP cannot serve both from one.
	wildcards := []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	r.port = newPort(PortConfig{V6Only: true, Request: r.receive, Addresses: func() (all []netip.AddrPort, _ error) {
		for _, ip := range wildcards {
			all = append(all, netip.AddrPortFrom(ip, r.number))
		}
		return all, nil
	}})
	var err error
	r.port.mu.Lock()
	for range portAttempts {
		if r.number, err = r.port.listen(netip.AddrPortFrom(wildcards[0], 0)); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	r.port.mu.Unlock()
	if err != nil {
		r.port.Close()
		return nil, classify(err)
	}
	r.port.update(nil)
	return r, nil
}

// Port returns the rendezvous's port number, which never changes.
func (r *Rendezvous) Port() uint16 { return r.number }

// Close stops listening and refuses the requests that are still unanswered. It
// does not wait for calls of handle, and lanes that were accepted go on.
func (r *Rendezvous) Close() {
	r.port.Close()
	r.mu.Lock()
	waiting := slices.Collect(maps.Keys(r.waiting))
	r.mu.Unlock()
	for _, q := range waiting {
		q.Refuse(errAnswered)
	}
}

func (r *Rendezvous) receive(id *cm.ID, data []byte) {
	hello, err := parseHello(data, requestMagic)
	if err != nil {
		Reject(id, encodeRejection(err))
		return
	}
	q := &request{rendezvous: r, id: id, hello: hello, data: data[:helloSize]}
	r.mu.Lock()
	admitted := r.active < maxRequests
	if admitted {
		r.active++
		r.waiting[q] = struct{}{}
	}
	r.mu.Unlock()
	if admitted {
		go r.serve(q)
	} else {
		Reject(id, encodeRejection(errTooManyRequests))
	}
}

// serve settles the MTU before the handler sees a request. The dialer asks again
// with the same claim, which the handler would take for a replay.
func (r *Rendezvous) serve(q *request) {
	if c, err := q.id.Device(); err == nil { // otherwise Accept reports it
		if mtu, err := portMTU(c, q.id.Port()); err == nil && mtu < q.hello.MTU {
			q.Refuse(&MTUError{mtu})
			return
		}
	}
	r.handle(q)
}

// A request implements [link.Request], and the [AcceptFormat] of version 2.
type request struct {
	rendezvous *Rendezvous
	id         *cm.ID
	hello      Hello
	data       []byte
	secret     link.Secret // set by Accept
}

func (q *request) Claim() link.Claim { return link.ParseClaim([link.ClaimSize]byte(q.data[claimAt:])) }

func (q *request) Route() link.Route {
	var name string
	if c, err := q.id.Device(); err == nil { // otherwise Accept reports it
		name = c.Device().Name
	}
	return routeOf(q.id, name, q.hello.Ring)
}

func (q *request) Verify(s link.Secret) bool { return s.Verify(q.data[proofAt:], q.data[:proofAt]) }

// answerOnce calls f unless the request has been answered.
func (q *request) answerOnce(f func()) {
	r := q.rendezvous
	r.mu.Lock()
	_, unanswered := r.waiting[q]
	delete(r.waiting, q)
	r.mu.Unlock()
	if !unanswered {
		return
	}
	f()
	r.mu.Lock()
	r.active--
	r.mu.Unlock()
}

func (q *request) Accept(ctx context.Context, s link.Secret, ring int, o link.Options) (lane *link.Lane, err error) {
	err = errAnswered
	q.answerOnce(func() {
		q.secret = s
		lane, err = Accept(ctx, q.id, q.hello, ring, o, q)
	})
	return lane, err
}

func (q *request) Refuse(err error) { q.answerOnce(func() { Reject(q.id, encodeRejection(err)) }) }

func (*request) FirstRelease() bool { return false }

func (q *request) Answer(own Hello) []byte {
	b := encodeHello(answerMagic, own)
	return append(b, q.secret.Prove(q.data, b)...)
}

func (*request) Rejection(err error) []byte { return encodeRejection(err) }
