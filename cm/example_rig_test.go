//go:build linux

package cm_test

import (
	"context"
	"log"
	"net/netip"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/model"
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

// simulateCard gives the process a software device until stop is called.
func simulateCard() (stop func()) {
	m := must(model.New())
	return func() { check(m.Close()) }
}

// simulateServer is simulateCard with a server that accepts one connection and takes its messages.
func simulateServer(address string) (stop func()) {
	stopCard, channel := simulateCard(), must(cm.Open())
	listener := must(channel.NewID(cm.Config{}))
	check(listener.Bind(cm.IP(netip.MustParseAddrPort(address))))
	check(listener.Listen(0))
	served := make(chan struct{})
	go func() {
		defer close(served)
		ctx := context.Background()
		id, _, err := listener.NextRequest(ctx)
		check(err)
		e := must(attachEnd(id, cm.QPConfig{}))
		check(id.Accept(ctx, cm.Params{PrivateData: []byte("ok")}))
		must(id.NextEvent(ctx))
		check(e.Close())
	}()
	return func() {
		<-served
		check(channel.Close())
		stopCard()
	}
}

// newQP makes a queue pair, and a function that closes it with its PD and CQ.
func newQP(device *verbs.Context) (*verbs.QP, func()) {
	pd, cq := must(device.AllocPD()), must(device.CreateCQ(verbs.CQConfig{Entries: 2}))
	qp := must(pd.CreateQP(verbs.QPConfig{SendCQ: cq}))
	return qp, func() { _, _, _ = qp.Close(), cq.Close(), pd.Close() }
}

// visit connects to a server and leaves again.
func visit(server cm.Addr) {
	ctx, channel := context.Background(), must(cm.Open())
	defer channel.Close()
	id := must(channel.NewID(cm.Config{}))
	check(id.Resolve(ctx, cm.Addr{}, server))
	e := must(attachEnd(id, cm.QPConfig{}))
	must(id.Connect(ctx, cm.Params{}))
	check(id.Disconnect(ctx))
	check(e.Close())
}
