//go:build linux

package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/ringlane/ringlane/verbs"
)

// A rig is the state of one running check. Its methods end the check at the
// first failure, as testing's Fatal does, so only the check's goroutine calls them.
type rig struct {
	ctx     context.Context
	device  *verbs.Context
	rand    *rand.ChaCha8
	closers []io.Closer

	loop               // zero until the first end is made
	address netip.Addr // on iWARP, once connected
}

// failure is the panic that unwinds a failed check.
type failure struct{ err error }

func run(ctx context.Context, device *verbs.Context, body func(*rig)) error {
	r := &rig{ctx: ctx, device: device, rand: rand.NewChaCha8([32]byte{})}
	if err := errors.Join(catch(func() { body(r) }), r.closeAfter(0)); err != nil {
		return fmt.Errorf("%s: %w", r.describe(), err)
	}
	return nil
}

// catch runs part of a check and returns its failure.
func catch(step func()) (err error) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case failure:
			err = p.err
		default:
			panic(p)
		}
	}()
	step()
	return nil
}

// closeAfter closes all but the first n of the things that the check has made, newest first.
func (r *rig) closeAfter(n int) (err error) {
	for _, c := range slices.Backward(r.closers[n:]) {
		if closeErr := c.Close(); !errors.Is(closeErr, verbs.ErrClosed) {
			err = errors.Join(err, closeErr)
		}
	}
	r.closers = r.closers[:n]
	return err
}

func (r *rig) iwarp() bool { return r.device.Device().IWARP }

func (r *rig) must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func (r *rig) require(ok bool, format string, args ...any) {
	if !ok {
		r.must(fmt.Errorf(format, args...))
	}
}

func (r *rig) need(supported bool, feature string) {
	r.require(supported, "%s: %w", feature, errors.ErrUnsupported)
}

func (r *rig) equal(what string, got, want uint32) {
	r.require(got == want, "%s is %#x, not %#x", what, got, want)
}

func (r *rig) sameBytes(what string, got, want []byte) {
	r.require(bytes.Equal(got, want), "%s of %d bytes left other bytes than it should", what, len(want))
}

// refused requires that err matches want.
func (r *rig) refused(what string, err, want error) {
	r.require(errors.Is(err, want), "%s gave %q, not %q", what, fmt.Sprint(err), want.Error())
}

// own closes c when the check ends, unless err says that there is no c.
func (r *rig) own(c io.Closer, err error) {
	r.must(err)
	r.closers = append(r.closers, c)
}

func (r *rig) random(n int) []byte {
	b := make([]byte, n)
	_, _ = r.rand.Read(b) // never fails
	return b
}

func (r *rig) expectEvent(ch *verbs.CompChannel, want *verbs.CQ) {
	cq, err := ch.Wait(r.ctx)
	r.require(err == nil, "no completion event: %w", err)
	r.require(cq == want, "a completion event names the wrong CQ")
}
