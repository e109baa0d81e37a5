//go:build linux

package shm

import (
	"context"
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A request comes with the dialer's memory file. Both messages end with a proof.
//
//	request  0 magic   4 ring size   8 slot size   12 features   16 claim   48 proof
//	answer   0 magic   4 verdict   8 features   16 proof
const (
	requestMagic = "RLs2"
	answerMagic  = "RLa2"
	claimAt      = 16
	answerSize   = 16 + link.ProofSize
)

var wire = binary.LittleEndian

// The verdicts.
const (
	accepted = iota
	refusedMalformed
	refusedUnknown // there is no such connection, or the proof is wrong
	refusedLimit
	refusedDisabled
	refusedStopped
)

func encodeRequest(g Geometry, c link.Claim, s link.Secret) []byte {
	b := wire.AppendUint32(wire.AppendUint32([]byte(requestMagic), uint32(g.Ring)), uint32(g.Slot))
	b = c.Append(wire.AppendUint32(b, 0))
	b = append(b, make([]byte, HelloSize-link.ProofSize-len(b))...)
	return append(b, s.Prove(b)...)
}

func parseRequest(b []byte) (g Geometry, c link.Claim, ok bool) {
	if len(b) != HelloSize || string(b[:4]) != requestMagic {
		return g, c, false
	}
	g = Geometry{Ring: int(wire.Uint32(b[4:])), Slot: int(wire.Uint32(b[8:]))}
	return g, link.ParseClaim([link.ClaimSize]byte(b[claimAt:])), g.Valid()
}

func encodeAnswer(verdict byte) []byte {
	b := make([]byte, answerSize)
	copy(b, answerMagic)
	b[4] = verdict
	return b
}

// checkAnswer returns nil if the answer accepts the request, and comes from a holder of the secret.
func checkAnswer(answer, request []byte, s link.Secret) error {
	refuse := func(kind reason.Kind, why string) error { return reason.New(kind, "%w: %s", unix.ECONNREFUSED, why) }
	if len(answer) != answerSize || string(answer[:4]) != answerMagic {
		return refuse(reason.Failed, "the listener gave no answer (check that it is running)")
	}
	switch body := answer[:answerSize-link.ProofSize]; answer[4] {
	case accepted:
		if !s.Verify(answer[len(body):], request, body) {
			return refuse(reason.Untrusted, "what answered does not hold the connection's secret (check who can write to Options.Dir)")
		}
		return nil
	case refusedUnknown:
		return refuse(reason.Peer, "the listener no longer has this connection")
	case refusedLimit:
		return refuse(reason.Limit, "the listener has no room for another lane (raise its ulimit -n, ulimit -v or vm.max_map_count)")
	case refusedDisabled:
		return refuse(reason.Peer, "the listener does not allow it (see its Options.Links and Options.FixedLink)")
	case refusedStopped:
		return refuse(reason.Stopped, "the listener's program has stopped reading")
	}
	return refuse(reason.Version, "the listener did not understand our request (upgrade the older end)")
}

// Dial asks for a lane on a socket that is connected to a listener's rendezvous. It takes the socket over.
func Dial(ctx context.Context, sock *Socket, s link.Secret, c link.Claim, g Geometry, o link.Options) (*link.Lane, error) {
	l, file, err := Offer(sock, g, o)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	s = sock.key(s)
	request := encodeRequest(g, c, s)
	answer, err := sock.Ask(ctx, request, file, answerSize)
	switch {
	case err != nil:
	case len(answer) == 0 && ctx.Err() != nil:
		err = Unanswered(ctx)
	default:
		err = checkAnswer(answer, request, s)
	}
	if err != nil {
		Discard(l)
		return nil, err
	}
	return l, nil
}

// Requests returns a handler for a [Server] that passes well-formed requests for lanes on.
func Requests(handle func(link.Request)) func(*Caller) {
	return func(c *Caller) {
		g, claim, ok := parseRequest(c.Hello)
		if !ok {
			c.Dismiss(encodeAnswer(refusedMalformed))
			return
		}
		handle(&request{caller: c, geometry: g, claim: claim})
	}
}

// A request implements [link.Request].
type request struct {
	caller   *Caller
	geometry Geometry
	claim    link.Claim
}

func (r *request) Claim() link.Claim { return r.claim }

func (r *request) Route() link.Route {
	return link.Route{Kind: link.SHM, Ring: r.geometry.Ring, Dir: r.caller.dir}
}

func (r *request) Verify(s link.Secret) bool {
	const body = HelloSize - link.ProofSize
	return r.caller.key(s).Verify(r.caller.Hello[body:], r.caller.Hello[:body])
}

func (r *request) Accept(_ context.Context, s link.Secret, _ int, o link.Options) (*link.Lane, error) {
	l, err := r.caller.Open(r.geometry, o)
	if err != nil {
		r.Refuse(err)
		return nil, err
	}
	body := encodeAnswer(accepted)[:answerSize-link.ProofSize]
	r.caller.Answer(append(body, r.caller.key(s).Prove(r.caller.Hello, body)...))
	return l, nil
}

func (r *request) Refuse(err error) {
	verdict := byte(refusedLimit)
	switch kind := reason.KindOf(err); {
	case errors.Is(err, ErrBadFile):
		verdict = refusedMalformed
	case kind == reason.Untrusted:
		verdict = refusedUnknown
	case kind == reason.Disabled:
		verdict = refusedDisabled
	case kind == reason.Stopped:
		verdict = refusedStopped
	}
	r.caller.Dismiss(encodeAnswer(verdict))
}
