//go:build linux

package cm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A client connects a queue pair of its own and sends one message.
func ExampleID_Connect() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	channel := must(cm.Open())
	defer channel.Close()

	id := must(channel.NewID(cm.Config{}))
	check(id.Resolve(ctx, cm.Addr{}, cm.IP(netip.MustParseAddrPort("192.0.2.1:7471"))))

	device := must(id.Device())
	pd := must(device.AllocPD())
	defer pd.Close()
	cq := must(device.CreateCQ(verbs.CQConfig{Entries: 2, Waitable: true}))
	defer cq.Close()
	qp := must(pd.CreateQP(verbs.QPConfig{SendCQ: cq, Cap: verbs.QPCap{MaxInline: 64}}))
	defer qp.Close()
	check(id.AttachQP(qp, cm.QPConfig{}))

	_, err := id.Connect(ctx, cm.Params{PrivateData: []byte("v1")})
	if rejection, ok := errors.AsType[*cm.RejectError](err); ok {
		log.Fatalf("%v: %q", rejection.Reason, rejection.PrivateData)
	}
	check(err)

	must(qp.PostSend([]verbs.SendWR{{Op: verbs.OpSend, Flags: verbs.Signaled, Inline: []byte("hello")}}))
	var done [1]verbs.WC
	must(cq.Wait(ctx, done[:]))
	check(done[0].Err())
	check(id.Disconnect(ctx))
}

// newQP stands for the program's own way of making a queue pair.
var newQP func(*verbs.Context) (*verbs.QP, error)

// A server accepts any number of connections on the channel's goroutine. Each
// id's context is its queue pair.
func ExampleHandler() {
	accept := func(id *cm.ID) error {
		device, err := id.Device()
		if err != nil {
			return err
		}
		qp, err := newQP(device)
		if err != nil {
			return err
		}
		id.SetContext(qp)
		if err := id.AttachQP(qp, cm.QPConfig{Access: verbs.RemoteRead}); err != nil {
			return err
		}
		// Receives are posted here.
		return id.StartAccept(cm.Params{ResponderResources: cm.MaxResponderResources})
	}
	handle := func(event cm.Event) {
		if event.Type == cm.EventConnectRequest {
			event.Err = accept(event.ID)
		}
		if event.Err != nil || event.Type == cm.EventDisconnected {
			log.Println(event.ID.RemoteAddr(), "has gone:", event.Err)
			event.ID.Close()
			if qp, ok := event.ID.Context().(*verbs.QP); ok {
				qp.Close()
			}
		}
	}

	listener := must(must(cm.Open()).NewID(cm.Config{Handler: handle}))
	check(listener.Bind(cm.IP(netip.MustParseAddrPort("[::]:7471"))))
	check(listener.Listen(0))
	select {}
}

// Sending to a multicast group takes no more than an address handle.
func ExampleID_Join() {
	channel := must(cm.Open())
	defer channel.Close()
	id := must(channel.NewID(cm.Config{PortSpace: cm.PortSpaceUDP}))
	check(id.Bind(cm.IP(netip.MustParseAddrPort("192.0.2.1:0"))))

	group := must(id.Join(context.Background(), cm.IP(netip.MustParseAddrPort("239.1.1.1:0")), cm.SendOnly))
	pd := must(must(id.Device()).AllocPD())
	defer pd.Close()
	ah := must(pd.CreateAH(group.AH()))
	defer ah.Close()
	fmt.Println(ah.Dest(verbs.MulticastQPN, group.QKey()).QKey == cm.UDQKey)
}

func ExampleIB() {
	addr := cm.IB(cm.IBAddr{
		GID:       netip.MustParseAddr("fe80::2:c903:0:1").As16(),
		PKey:      0xffff,
		ServiceID: cm.PortSpaceIB.ServiceID(7471),
	})
	fmt.Println(addr)
	// Output: [fe80::2:c903:0:1]:0x13f1d2f
}
