//go:build linux

package rdma

import (
	"context"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// Dial asks the rendezvous at an address for a lane, with rings of at most the size
// given. If from is not valid, the routing table chooses the local address. Dial
// returns once a full-sized packet has reached the listener, so the lane is ready to send.
//
// A request can go unanswered for minutes, so ctx should have a deadline. After an
// error nothing is left allocated.
func Dial(ctx context.Context, from netip.Addr, to netip.AddrPort, s link.Secret, c link.Claim, ring int, o link.Options) (*link.Lane, error) {
	return Connect(ctx, from, to, ring, o, claimant{s, c})
}

// A claimant is the [DialFormat] of version 2.
type claimant struct {
	secret link.Secret
	claim  link.Claim
}

var errUnproved = reason.New(reason.Untrusted,
	"%w: the program on the RDMA port is not the one that TCP reaches (check that this RDMA address belongs to that host)", unix.EACCES)

func (claimant) FirstRelease() bool { return false }

func (c claimant) Request(own Hello) []byte {
	b := encodeHello(requestMagic, own)
	copy(b[claimAt:], c.claim.Append(nil))
	return append(b, c.secret.Prove(b)...)
}

func (c claimant) ParseAnswer(request, answer []byte) (Hello, error) {
	h, err := parseHello(answer, answerMagic)
	if err == nil && !c.secret.Verify(answer[proofAt:helloSize], request, answer[:proofAt]) {
		return Hello{}, errUnproved
	}
	return h, err
}

func (claimant) ParseRejection(b []byte) error { return parseRejection(b) }
