//go:build linux

package cm_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

// datagramService resolves a service and exchanges datagrams with it.
func (r *rig) datagramService(config cm.Config, ip netip.Addr) {
	server := r.attach(r.listener(config, ip), cm.QPConfig{})
	client := r.attach(r.resolved(config, server.LocalAddr()), cm.QPConfig{})
	r.fails(client.StartConnect(cm.Params{PrivateData: filled(181)}), unix.EINVAL, "holds 180")
	r.ok(client.StartConnect(cm.Params{PrivateData: filled(180)}))
	request, asked := r.request(server.ID)
	r.sameBytes(asked.PrivateData, filled(180))
	r.ok(request.Accept(r.ctx, cm.Params{PrivateData: filled(136)}))

	peer := r.next(client.ID, cm.EventEstablished).Peer
	r.sameBytes(peer.PrivateData, filled(136))
	if peer.QPN != server.qp.Num() || peer.QKey != cm.UDQKey || r.attr(server).QKey != cm.UDQKey {
		r.Fatalf("the reply has QP %d and Q_Key %#x, and the queue pair %#x", peer.QPN, peer.QKey, r.attr(server).QKey)
	}
	r.sendTo(client, r.dest(client, peer.AH, peer.QPN, peer.QKey), "ping")
	r.sendTo(server, r.sender(server), "pong")
	r.expect(client, "pong")
}

func TestLabSIDR(t *testing.T) {
	r := labRig(t)
	r.datagramService(datagrams, r.self)
	r.datagramService(datagrams, labtest.Self.IPv6())

	_, err := r.resolved(datagrams, at(r.peer, 9)).Connect(r.ctx, cm.Params{})
	r.fails(err, cm.SIDRNoService, "nothing listens")
	r.fails(err, unix.ECONNREFUSED, "")

	listener := r.listener(datagrams, netip.IPv4Unspecified())
	client := r.resolved(datagrams, at(r.self, portOf(listener)))
	r.ok(client.StartConnect(cm.Params{}))
	request, _ := r.request(listener)
	r.fails(request.Accept(r.ctx, cm.Params{}), unix.EINVAL, "no queue pair")
	r.ok(request.Reject(filled(136)))
	err = r.next(client, cm.EventUnreachable).Err
	r.fails(err, cm.SIDRRejected, "refused")
	unreachable, _ := errors.AsType[*cm.UnreachableError](err)
	r.sameBytes(unreachable.PrivateData, filled(136))
}

func (r *rig) join(e *end, group netip.Addr, mode cm.JoinMode) verbs.Dest {
	r.Helper()
	g, err := e.Join(r.ctx, at(group, 0), mode)
	r.ok(err)
	return r.dest(e, g.AH(), verbs.MulticastQPN, g.QKey())
}

// groupSender sends a datagram to each group named on its input, with the name as its text.
var groupSender = proctest.Register("group sender", func(args []string) error {
	ctx := context.Background()
	id, err := boundID(datagrams, args[0])
	if err != nil {
		return err
	}
	e, err := attachEnd(id, cm.QPConfig{})
	if err != nil {
		return err
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		g, err := id.Join(ctx, at(netip.MustParseAddr(lines.Text()), 0), cm.SendOnly)
		if err != nil {
			return err
		}
		ah, err := e.pd.CreateAH(g.AH())
		if err != nil {
			return err
		}
		wr := verbs.SendWR{Op: verbs.OpSend, Inline: lines.Bytes(), Dest: ah.Dest(verbs.MulticastQPN, g.QKey())}
		if err := errors.Join(e.post(ctx, wr), ah.Close(), g.Leave()); err != nil {
			return err
		}
	}
	return nil
})

// boundID is for roles, whose exit closes the channel.
func boundID(config cm.Config, ip string) (*cm.ID, error) {
	channel, err := cm.Open()
	if err != nil {
		return nil, err
	}
	id, err := channel.NewID(config)
	if err != nil {
		return nil, err
	}
	return id, id.Bind(at(netip.MustParseAddr(ip), 0))
}

func TestLabMulticast(t *testing.T) {
	r := labRig(t)
	sender := labtest.Peer.Start(t, groupSender.Cmd(r.peer.String()))
	for _, c := range []struct {
		local  netip.Addr
		prefix string
	}{{r.self, "239.1.2."}, {labtest.Self.IPv6(), "ff15::1:"}, {r.self, "ff15::2:"}} {
		r.run(fmt.Sprint(c.local, " in ", c.prefix), func(r *rig) {
			name := func(n string) netip.Addr { return netip.MustParseAddr(c.prefix + n) }
			kept, left, sendOnly := name("1"), name("2"), name("3")
			e := r.attach(r.bound(datagrams, c.local), cm.QPConfig{})
			r.join(e, kept, cm.FullMember)
			r.join(e, sendOnly, cm.SendOnly)
			g, err := e.Join(r.ctx, at(left, 0), cm.FullMember)
			r.ok(err)
			_, err = e.Join(r.ctx, at(left, 1), cm.FullMember)
			r.fails(err, unix.EADDRINUSE, "already")
			sender.Send(left.String())
			r.expect(e, left.String())

			// Datagrams arrive in order, so the last proves that the others were not delivered.
			r.ok(g.Leave())
			r.ok(g.Leave())
			for _, group := range []netip.Addr{left, sendOnly, kept} {
				sender.Send(group.String())
			}
			r.expect(e, kept.String())

			r.ok(e.ID.Close())
			if groups := labtest.Self.Shell(r, "ip maddr show dev "+labtest.Interface); strings.Contains(groups, c.prefix) {
				r.Errorf("memberships outlive their id:\n%s", groups)
			}
		})
	}
	sender.CloseStdin()
	sender.Success()

	group := at(netip.MustParseAddr("239.1.2.9"), 0)
	_, err := r.bound(datagrams, netip.IPv4Unspecified()).Join(r.ctx, group, cm.FullMember)
	r.fails(err, cm.ErrNoDevice, "bound to an address")
	_, err = r.listener(datagrams, r.self).Join(r.ctx, group, cm.FullMember)
	r.fails(err, unix.EINVAL, "only bound")
	_, err = r.bound(datagrams, r.self).Join(r.ctx, at(r.self, 0), cm.FullMember)
	r.fails(err, unix.EINVAL, "not a multicast address")
}
