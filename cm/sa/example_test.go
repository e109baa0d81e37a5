//go:build linux

package sa_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/ringlane/ringlane/cm/sa"
)

func ExampleClient_Paths() {
	client, err := sa.Open("mlx5_0", 1, sa.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	query := sa.PathRecord{
		SGID:     netip.MustParseAddr("fe80::2:c903:0:1").As16(),
		DGID:     netip.MustParseAddr("fe80::2:c903:0:2").As16(),
		NumPaths: 6,
	}
	paths, err := client.Paths(context.Background(), query, sa.PathSGID|sa.PathDGID|sa.PathNumPaths)
	if err != nil {
		log.Fatal(err)
	}
	for _, p := range paths {
		fmt.Printf("LID %d to %d, SL %d, MTU %d, %d Mb/s\n", p.SLID, p.DLID, p.SL, p.MTU.Bytes(), p.Rate.Mbps())
	}
}

func ExamplePathRecord_MarshalBinary() {
	wire, err := sa.PathRecord{DLID: 2, SLID: 1}.MarshalBinary()
	fmt.Printf("%d bytes, LIDs % x, %v\n", len(wire), wire[40:44], err)

	_, err = sa.PathRecord{SL: 16}.MarshalBinary()
	fmt.Println(err)
	// Output:
	// 64 bytes, LIDs 00 02 00 01, <nil>
	// sa: path record: SL is 16 and has 4 bits: value does not fit its field
}
