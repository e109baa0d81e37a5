//go:build linux

// Command read passes a text between two hosts by RDMA READ. The server's
// program takes no part in the transfer: it only says where the bytes are.
//
//	read serve ADDRESS:PORT TEXT
//	read fetch ADDRESS:PORT
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"os"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	serving := len(args) == 3 && args[0] == "serve" && args[2] != ""
	if !serving && (len(args) != 2 || args[0] != "fetch") {
		return errors.New("usage: read serve ADDRESS:PORT TEXT, or read fetch ADDRESS:PORT")
	}
	addr, err := netip.ParseAddrPort(args[1])
	if err != nil {
		return fmt.Errorf("%q is not an address such as 10.0.0.1:7471: %w", args[1], err)
	}
	channel, err := cm.Open()
	if err != nil {
		return err
	}
	defer channel.Close()
	id, err := channel.NewID(cm.Config{})
	if err != nil {
		return err
	}
	if serving {
		return serve(context.Background(), id, cm.IP(addr), []byte(args[2]))
	}
	text, err := fetch(context.Background(), id, cm.IP(addr))
	if err == nil {
		fmt.Printf("%q\n", text)
	}
	return err
}

// A region is what a peer must know to read our memory. It travels in the
// private data of the server's acceptance.
type region struct {
	Addr      uint64
	Key, Size uint32
}

// queues are the objects of one end of a connection.
type queues struct {
	pd *verbs.PD
	cq *verbs.CQ
	qp *verbs.QP
}

// withQueues gives the id a queue pair on its device, and closes it after use returns.
func withQueues(id *cm.ID, peerMay verbs.Access, use func(queues) error) (err error) {
	dev, err := id.Device()
	if err != nil {
		return err
	}
	var q queues
	if q.pd, err = dev.AllocPD(); err != nil {
		return err
	}
	defer q.pd.Close()
	if q.cq, err = dev.CreateCQ(verbs.CQConfig{Entries: 2, Waitable: true}); err != nil {
		return err
	}
	defer q.cq.Close()
	if q.qp, err = q.pd.CreateQP(verbs.QPConfig{SendCQ: q.cq}); err != nil {
		return err
	}
	defer q.qp.Close()
	if err := id.AttachQP(q.qp, cm.QPConfig{Access: peerMay}); err != nil {
		return err
	}
	return use(q)
}
